import sys

from gradlab._cli.main import main

sys.exit(main())
