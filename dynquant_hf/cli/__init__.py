"""The work behind each command. `dynquant_hf_cli` declares the options and calls `run` in these modules."""
