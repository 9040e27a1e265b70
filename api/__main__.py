import sys

from bpfis.cli import main

sys.exit(main())
