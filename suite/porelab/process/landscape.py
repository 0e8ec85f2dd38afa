"""The reward as a function of power, speed and hatch, computed from interpolated melt pools."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.special import expit

from porelab.core.specs.process import ProcessSettings
from porelab.process.defects import MIN_POOL_EXTENT_UM, compute_defect_ratios, compute_energy_density_j_mm3
from porelab.process.eagar_tsai import MeltPool, NumericArray, solve_melt_pool

MAX_STEP_SIZE = 0.2
CUBIC_KNOT_COUNT, LINEAR_KNOT_COUNT = 33, 97
MIN_SMOOTH_EXTENT_UM = 2.0


class RewardLandscape:
    """The reward function within the bounds of `process`.

    A position holds power, speed and hatch along its last axis, each scaled from its bounds to [-1, 1].
    """

    def __init__(self, process: ProcessSettings) -> None:
        self.process = process
        self.lower_bounds, self.upper_bounds = np.array(process.bounds).T
        axes, pool = self._solve_knot_grid(CUBIC_KNOT_COUNT)
        # The logarithms of the extents diverge near the melting threshold. Bounds that come close to it are
        # interpolated linearly, on a finer grid.
        self.is_smooth = bool(np.min(pool) > MIN_SMOOTH_EXTENT_UM)
        if not self.is_smooth:
            axes, pool = self._solve_knot_grid(LINEAR_KNOT_COUNT)
        degree = 3 if self.is_smooth else 1
        self.splines = [
            RectBivariateSpline(*np.log(axes), np.log(extent) if self.is_smooth else extent, kx=degree, ky=degree)
            for extent in pool
        ]
        groups = np.array([self._compute_dimensionless_groups(pool, axes[1], hatch) for hatch in process.bounds[2]])
        self.group_minima = groups.min(axis=(0, 2, 3))
        self.group_ranges = np.ptp(groups, axis=(0, 2, 3)) + MIN_POOL_EXTENT_UM**3

    def to_parameters(self, position: NumericArray) -> NumericArray:
        """Return the power, speed and hatch at `position`, in physical units."""
        bound_ranges = self.upper_bounds - self.lower_bounds
        return np.asarray(self.lower_bounds + (position + 1) * bound_ranges / 2)

    def interpolate_melt_pool(self, power_w: Any, speed_mm_s: Any) -> MeltPool:
        """Return the melt pools at `power_w` and `speed_mm_s`, interpolated between solved pools."""
        log_coordinates = np.log(power_w), np.log(speed_mm_s)
        extents = [spline.ev(*log_coordinates)[()] for spline in self.splines]
        return MeltPool(*(map(np.exp, extents) if self.is_smooth else extents))

    def compute_reward(self, power_w: Any, speed_mm_s: Any, hatch_um: Any) -> Any:
        """Return the reward that `process.reward` selects, at the given parameters.

        `printed` is equation 1 of the attention-SAC paper, and `window` has the sign that its text describes.
        `printable` is `window` minus a smooth penalty for each defect.
        """
        pool = self.interpolate_melt_pool(power_w, speed_mm_s)
        overlap, flow = self._compute_dimensionless_groups(pool, speed_mm_s, hatch_um)
        scaled_overlap = (overlap - self.group_minima[0]) / self.group_ranges[0]
        scaled_flow = (flow - self.group_minima[1]) / self.group_ranges[1]
        energy_density = compute_energy_density_j_mm3(power_w, speed_mm_s, hatch_um, self.process.layer_um)
        overlap_term = 5 * expit(6 * scaled_overlap + 0.8)
        flow_term = 5 * expit(12 * scaled_flow + 0.75)
        max_energy_term = 2 * expit(0.1 * energy_density - 17)
        min_energy_term = 2 * expit(0.1 * energy_density - 5)
        reward = overlap_term + flow_term - max_energy_term - 2
        reward = reward - min_energy_term if self.process.reward == "printed" else reward + min_energy_term
        if self.process.reward == "printable":
            defect_ratios = compute_defect_ratios(self.process, pool, power_w, speed_mm_s, hatch_um).values()
            reward = reward - 2 * sum(expit(20 * (ratio - 1)) for ratio in defect_ratios)
        return reward

    def compute_position_reward(self, position: NumericArray) -> Any:
        """Return the reward at `position`, which may have leading batch axes."""
        return self.compute_reward(*self.to_parameters(position).T).T

    def make_grid(self, points_per_axis: int) -> list[NumericArray]:
        """Return a sparse grid of power, speed and hatch over the bounds, with `points_per_axis` values each."""
        axes = np.linspace(self.lower_bounds, self.upper_bounds, points_per_axis).T
        return list(np.meshgrid(*axes, indexing="ij", sparse=True))

    def _solve_knot_grid(self, knot_count: int) -> tuple[NumericArray, MeltPool]:
        axes = np.geomspace(self.lower_bounds[:2], self.upper_bounds[:2], knot_count).T
        return axes, solve_melt_pool(self.process, axes[0][:, None], axes[1])

    def _compute_dimensionless_groups(self, pool: MeltPool, speed_mm_s: Any, hatch_um: Any) -> tuple[Any, Any]:
        """Return equations 2 and 3 without their constant factors, which cancel in min-max scaling."""
        return pool.depth_um * pool.width_um / hatch_um, pool.depth_um / speed_mm_s


def get_reward_landscape(process: ProcessSettings) -> RewardLandscape:
    """Return the cached landscape of `process`. The cache key omits subclass fields, such as a run's seed."""
    return _build_cached_landscape(
        ProcessSettings(**{key: getattr(process, key) for key in ProcessSettings.model_fields})
    )


_build_cached_landscape = lru_cache(maxsize=8)(RewardLandscape)


def apply_action(position: NumericArray, action: NumericArray) -> NumericArray:
    """Return `position` moved by `MAX_STEP_SIZE` times `action`. The action and the result are clipped to [-1, 1]."""
    # `np.clip` takes several times as long on three values.
    clipped_action = np.minimum(np.maximum(action, -1), 1)
    next_position = position + MAX_STEP_SIZE * clipped_action
    clipped_position = np.minimum(np.maximum(next_position, -1), 1)
    return np.asarray(clipped_position)
