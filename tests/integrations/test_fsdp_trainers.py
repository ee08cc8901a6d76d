"""FSDP2 through the trainers on two ranks, against one process in stock fp32."""

import pytest
from integrations import sharded_lightning, sharded_transformers
from launching import Launch, cases_in
from released import sharded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::trl")]

for module in (sharded, sharded_lightning, sharded_transformers):
    globals().update({name: getattr(module, name) for name in cases_in(vars(module))})


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    sharded_transformers.write_references(folder)
    return Launch(__file__, 2, folder)


@pytest.mark.parametrize("case", cases_in(globals()))
def test_on_two_ranks(case, launch):
    launch.check(case)
