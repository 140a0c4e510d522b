import itertools

import pytest

from slotwise.serving import UnsupportedFeature
from slotwise.serving.hf.attention import _REFUSED_ARGUMENTS, _parse_call


@pytest.mark.parametrize("names", list(itertools.combinations(sorted(_REFUSED_ARGUMENTS), 2)))
def test_of_two_refused_arguments_every_run_names_the_first(names):
    with pytest.raises(UnsupportedFeature, match=_REFUSED_ARGUMENTS[names[0]]):
        _parse_call(None, None, None, None, None, **dict.fromkeys(names, 1))
