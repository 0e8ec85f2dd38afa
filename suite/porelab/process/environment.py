"""The Gymnasium environment `porelab/LPBF-v0`, and the evaluation of a greedy policy in it."""

from collections.abc import Callable
from itertools import product
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from porelab.core.settings import validate_settings
from porelab.core.specs.process import EPISODE_STEPS, ProcessSettings
from porelab.process.eagar_tsai import NumericArray
from porelab.process.landscape import RewardLandscape, apply_action, get_reward_landscape

DISCRETE_ACTIONS = np.array(list(product([-1, 0, 1], repeat=3)), np.float32)
# The centers of 64 equal cells, so that their mean return approximates that of a uniformly distributed start.
GREEDY_START_POSITIONS = np.array(list(product([-0.75, -0.25, 0.25, 0.75], repeat=3)), np.float32)

Policy = Callable[[NumericArray], NumericArray]
"""Maps a batch of positions to actions, each either three values or an index into `DISCRETE_ACTIONS`."""


class LPBF(gymnasium.Env[NumericArray, Any]):
    """An environment whose actions adjust power, speed and hatch, and whose reward is that of the new position.

    Without `process`, `settings` are validated as `ProcessSettings`, such as `material="IN718"` or
    `reward="printable"`. With `discrete`, an action is an index into `DISCRETE_ACTIONS`.
    """

    def __init__(self, process: ProcessSettings | None = None, discrete: bool = False, **settings: Any) -> None:
        self.landscape = get_reward_landscape(
            process or validate_settings(ProcessSettings, settings, "porelab/LPBF-v0")
        )
        self.is_discrete = discrete
        self.observation_space = Box(-1, 1, (3,), np.float32)
        self.action_space = Discrete(len(DISCRETE_ACTIONS)) if discrete else Box(-1, 1, (3,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NumericArray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-1, 1, 3).astype(np.float32), 0
        return self.position, {}

    def step(self, action: Any) -> tuple[NumericArray, float, bool, bool, dict[str, Any]]:
        self.position = apply_action(
            self.position, DISCRETE_ACTIONS[action] if self.is_discrete else np.asarray(action, np.float32)
        )
        self.step_count += 1
        reward = float(self.landscape.compute_position_reward(self.position))
        is_truncated = self.step_count >= EPISODE_STEPS
        return self.position, reward, False, is_truncated, {}


def evaluate_greedy_policy(landscape: RewardLandscape, policy: Policy) -> tuple[float, NumericArray]:
    """Run `policy` on `landscape` for one episode from each of `GREEDY_START_POSITIONS`.

    Return the mean return, and the final position of the episode with the median final reward.
    """
    positions, trajectory = GREEDY_START_POSITIONS, []
    for _ in range(EPISODE_STEPS):
        actions = policy(positions)
        positions = apply_action(
            positions, DISCRETE_ACTIONS[actions] if actions.ndim == 1 else actions.astype(np.float32)
        )
        trajectory.append(positions)
    rewards = landscape.compute_position_reward(np.array(trajectory))
    median_index = np.argsort(rewards[-1])[len(positions) // 2]
    return float(rewards.sum(axis=0).mean()), positions[median_index]
