import sys

from kernelserve.cli import main

sys.exit(main())
