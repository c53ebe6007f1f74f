import sys

from node_agent.service import script

sys.exit(script())
