"""U-SAMNet with an evidential head: a Beta distribution for each pixel, from one pass.

After Sensoy, Kaplan and Kandemir, "Evidential Deep Learning to Quantify Classification Uncertainty" (2018).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from porelab.core.specs.segmentation import NetworkSpec
from porelab.segmentation.models.base import NetworkOutputs, Prediction, compute_weighted_mean, to_prediction
from porelab.segmentation.models.blocks import PRIOR_LOG_ODDS
from porelab.segmentation.models.usamnet import USAMNet

PRIOR_WEIGHT = 0.01
MAX_LOG_EVIDENCE = 10.0


class EvidentialUSAMNet(USAMNet):
    """U-SAMNet with a second 1x1 head, so that it predicts evidence for both defect and background."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.background = nn.Conv2d(self.segmentation.in_channels, 1, 1)

    def apply_heads(self, features: Tensor, gate: Tensor | None) -> NetworkOutputs:
        outputs = super().apply_heads(features, gate)
        # Evidence is exponential in the logits: linear evidence cannot reach odds of 1 to 100.
        log_evidence = torch.cat([outputs.logits, self.background(features).float()], 1)
        log_evidence = (log_evidence - PRIOR_LOG_ODDS).clamp(max=MAX_LOG_EVIDENCE)
        log_alpha, log_beta = functional.softplus(log_evidence).chunk(2, 1)
        return outputs._replace(logits=log_alpha - log_beta, evidence=log_evidence.exp())

    def compute_losses(
        self, outputs: NetworkOutputs, masks: Tensor, clean_images: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Add a prior loss that penalizes evidence for the wrong class.

        The cross-entropy of the Beta distribution's mean is already its negative log marginal likelihood.
        """
        assert outputs.evidence is not None
        wrong_concentration = 1 + torch.where(masks > 0, outputs.evidence[:, 1:], outputs.evidence[:, :1])
        divergence_from_uniform = wrong_concentration.log() - 1 + 1 / wrong_concentration
        return super().compute_losses(outputs, masks, clean_images, weights) | {
            "prior_loss": PRIOR_WEIGHT * compute_weighted_mean(divergence_from_uniform, weights)
        }

    def predict(self, images: Tensor) -> Prediction:
        outputs = self(images)
        mean = outputs.logits.sigmoid()
        return to_prediction(outputs, mean * (1 - mean) / (outputs.evidence.sum(1, keepdim=True) + 3))
