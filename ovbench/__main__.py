"""Let `python -m ovbench` do what the `ovbench` command does."""

import sys

from ovbench.cli.main import main

sys.exit(main())
