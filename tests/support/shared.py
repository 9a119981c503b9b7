"""Public data and recordings that may lie beside a clone."""

import pytest

from tests.support.standins import ROOT

SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the ../shared folder")
