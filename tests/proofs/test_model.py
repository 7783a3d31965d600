import os

import pytest

from tests.proofs.exploring import explore
from tests.proofs.machine import Lanes
from tests.proofs.machine_families import Families
from tests.proofs.machine_limits import Limits
from tests.proofs.machine_lines import Lines


@pytest.mark.timeout(0 if "TOWPATH_TEST_EXAMPLES" in os.environ else 300)
@pytest.mark.parametrize("machine", [Lanes, Families, Limits, Lines])
def test_random_steps_agree_with_the_contract(url, machine):
    """Set TOWPATH_TEST_EXAMPLES for a longer search."""
    explore(url, int(os.environ.get("TOWPATH_TEST_EXAMPLES", "20")), machine)
