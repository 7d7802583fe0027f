"""`python -m dynquant_hf`."""

from dynquant_hf_cli.app import main

if __name__ == "__main__":
    main()
