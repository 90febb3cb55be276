import sys

from ovbench.cli.main import main

sys.exit(main())
