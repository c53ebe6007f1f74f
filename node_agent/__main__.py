import sys

from node_agent.cmd.main import main

sys.exit(main())
