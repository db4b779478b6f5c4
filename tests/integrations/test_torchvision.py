"""torchvision's detectors, whose sizes depend on scores that the virtual GPU does not compute."""

import pytest
from library_jobs import SAYING, has_note, said

pytestmark = pytest.mark.integration


def test_a_detectors_heads_get_their_full_quotas_of_regions(run):
    program = f"""{SAYING}
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
backbone.out_channels = 8
model = MaskRCNN(
    backbone, num_classes=3, min_size=256, rpn_anchor_generator=AnchorGenerator(((32, 64),), ((0.5, 1, 2),)),
    box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2), mask_roi_pool=MultiScaleRoIAlign(["0"], 14, 2),
    box_batch_size_per_image=400, box_positive_fraction=0.25,
).cuda()
regions = []
for head in (model.roi_heads.box_head, model.roi_heads.mask_head):
    head.register_forward_pre_hook(lambda _, inputs: regions.append(len(inputs[0])))
target = dict(boxes=torch.tensor([[20.0, 20, 90, 120]]), labels=torch.tensor([1]), masks=torch.ones(1, 256, 256).byte())
target = dict((name, tensor.cuda()) for name, tensor in target.items())
sum(model([torch.rand(3, 256, 256).cuda()] * 2, [target] * 2).values()).backward()
say(box_head=regions[0], mask_head=regions[1])
"""
    result = run(program)
    assert said(result) == {"box_head": 2 * 400, "mask_head": 2 * 100}  # of two images
    assert has_note(result, "as many regions as a trained model")


def test_nms_keeps_every_unknown_box_and_of_known_ones_those_that_the_cpu_keeps(run):
    program = f"""{SAYING}
from torchvision.ops import nms
corners = torch.rand(300, 2) * 20
boxes, scores = torch.cat([corners, corners + 10], 1), torch.rand(300)
computed = torch.nn.functional.conv1d(torch.rand(1, 64, 300 * 4).cuda(), torch.rand(1, 64, 1).cuda()).view(300, 4)
say(
    unknown=len(nms(computed, scores.cuda(), 0.5)),
    known=nms(boxes.cuda(), scores.cuda(), 0.5).tolist(),
    on_the_cpu=nms(boxes, scores, 0.5).tolist(),
)
"""
    facts = said(run(program))
    assert facts["unknown"] == 300
    assert facts["known"] == facts["on_the_cpu"] and 1 < len(facts["known"]) < 100
