"""Runs a module as `python -m` does, with further arguments that come from the environment.

Every user of a machine can read a command line, and some servers take their key only as an argument.
"""

import json
import os
import runpy
import sys

VARIABLE = "COMMUTATOR_SECRET_ARGUMENTS"

if __name__ == "__main__":
    sys.argv = [*sys.argv[1:], *json.loads(os.environ.pop(VARIABLE))]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
