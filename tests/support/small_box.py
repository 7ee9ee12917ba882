"""The `homeserve` command, believing that the box has SMALL_BOX_BYTES of RAM, so that tiny models must swap.

`tests.support.daemon` runs it whenever that variable is set.
"""

import os
import sys

from homeserve.cli.main import main
from homeserve.config.units import GIB
from homeserve.kinds import survey as model_survey
from tests.support.boxes import box

model_survey.read_machine = lambda: box(ram_gib=int(os.environ["SMALL_BOX_BYTES"]) / GIB)
sys.exit(main())
