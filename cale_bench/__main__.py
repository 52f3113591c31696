"""Runs the command as `python -m cale_bench`."""

import sys

from cale_bench.cli.main import main

sys.exit(main())
