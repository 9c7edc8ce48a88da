import sys

from cudatrainer.cli import main

sys.exit(main())
