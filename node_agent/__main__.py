import sys

from node_agent.cmd.main import script

sys.exit(script())
