"""Each feature beside what a user would otherwise use, on the same two cores. A subject is one file."""

import os

# No entrant reports its use or looks for updates. The hub's client reads these when it is imported.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")
