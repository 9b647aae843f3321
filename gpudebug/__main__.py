import sys

from gpudebug.cli import main

sys.exit(main())
