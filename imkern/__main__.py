import sys

from imkern.cli import main

sys.exit(main())
