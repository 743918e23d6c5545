import re

import pytest

from .common import ESTIMATORS


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_help_describes_each_parameter_with_its_default(kind):
    listed = re.findall(r"^(\w+) : .*, default (.*)\n    \S", kind.__doc__, re.MULTILINE)
    assert dict(listed) == {name: repr(value) for name, value in kind().get_params().items()}
