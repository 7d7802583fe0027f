"""A program written against version 0.1.0, which uses all of its public interface. `test_program.py` runs it.

It imports nothing internal and nothing from the other tests. If it fails, mend the package and not the program.
"""

import gc

import commands
import library
import tiny

gc.freeze()  # or each collection would walk through all that was imported
tiny.write()
for step in (*library.STEPS, *commands.STEPS):
    step()
print("Every step passed.")
