"""Each feature beside what a user would otherwise use, on the same two cores. A subject is one file."""

import os

# No entrant gets a GPU or reports its use. The libraries read these when they are imported.
os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")
