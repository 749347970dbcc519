import sys

from lipgate.cli import main

sys.exit(main())
