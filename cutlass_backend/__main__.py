import sys

from cutlass_backend.cli import main

sys.exit(main())
