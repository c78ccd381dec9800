"""A user's own description of a GPU, for `plan(gpu=path)`."""

import json

import pytest
import torch

import convtune
from sim import wheels

pytestmark = pytest.mark.skipif(not wheels.find("lib/libcudnn.so.9"), reason="needs cuDNN's wheel")

H100 = {
    "deviceVer": 900,
    "multiProcessorCount": 132,
    "maxSharedMemoryPerBlockOptin": 232448,
    "totalGlobalMem": 84942979072,
}


def plan(gpu):
    layer = torch.nn.Conv2d(16, 16, 3, device="meta")
    return convtune.plan(layer, torch.empty(4, 16, 8, 8, device="meta"), gpu=gpu, backward=False)


def test_a_description_saved_by_an_editor_plans_as_the_card_does(tmp_path):
    path = tmp_path / "card.json"
    text = json.dumps(H100 | {"deviceName": "my\xa0card", "remarks": "ours"}, indent="\t")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert plan(path) == plan("h100")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"deviceVer": 90}, "deviceVer must be .* 900 for 9.0"),
        ({"deviceVer": True}, "deviceVer must be a whole number"),
        ({"multiProcessorCount": 0}, "multiProcessorCount must be a whole number from 1"),
        ({"multiProcessorCount": 2**32}, r"multiProcessorCount must be less than 2\^31"),
        ({"l2CachSize": 1}, "'l2CacheSize' must be meant"),
    ],
)
def test_a_bad_description_is_refused_by_name_and_cause(tmp_path, change, cause):
    path = tmp_path / "card.json"
    path.write_text(json.dumps(H100 | change))
    with pytest.raises(convtune.Error, match=rf"card\.json.*{cause}"):
        plan(path)
