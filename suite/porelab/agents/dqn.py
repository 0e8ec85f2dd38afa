"""DQN (Mnih et al., 2015) over the 27 discrete actions."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from porelab.agents.algorithm import OffPolicyAgent, Transitions
from porelab.agents.learner import AgentLearner, AgentModule, LossFunction, make_frozen_copy
from porelab.agents.networks import STATE_SIZE, build_mlp
from porelab.core.specs.process import EPISODE_STEPS
from porelab.process.environment import DISCRETE_ACTIONS

TARGET_UPDATE_INTERVAL_STEPS = 10_000
EXPLORATION_FRACTION = 0.1
FINAL_EPSILON = 0.05


class QModule(AgentModule):
    """The Q-network and its target network."""

    def setup(self) -> None:
        self.critic = build_mlp(STATE_SIZE, 64, 64, len(DISCRETE_ACTIONS))
        self.target = make_frozen_copy(self.critic)

    def select_greedy_actions(self, states: Tensor) -> Any:
        return self.critic(states).argmax(1)


class DQNLearner(AgentLearner):
    """Trains the Q-network."""

    target_names: ClassVar = {"critic": "target"}
    max_gradient_norm = 10.0

    def get_loss_functions(self) -> dict[str, LossFunction]:
        return {"critic": self.compute_critic_loss}

    def compute_critic_loss(self, module: QModule, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the Huber loss of the temporal-difference errors of `rows`, and the metrics to log."""
        batch = Transitions.from_rows(rows)
        targets = batch.rewards + self.config.gamma * module.target(batch.next_states).amax(1)
        values = module.critic(batch.states).gather(1, batch.actions[:, :1].long())[:, 0]
        loss = functional.smooth_l1_loss(values, targets)
        return loss, {"loss": loss}


class DQN(OffPolicyAgent):
    """DQN with epsilon-greedy exploration. Epsilon decays linearly over `EXPLORATION_FRACTION` of the run."""

    module_class, learner_class, is_discrete = QModule, DQNLearner, True

    def sample_random_action(self, rng: np.random.Generator) -> Any:
        return rng.integers(len(DISCRETE_ACTIONS))

    def select_policy_action(self, state: Tensor, rng: np.random.Generator) -> Any:
        decay_progress = min(1, self.step_count / (EXPLORATION_FRACTION * self.spec.episodes * EPISODE_STEPS))
        epsilon = 1 - decay_progress * (1 - FINAL_EPSILON)
        if rng.random() < epsilon:
            return self.sample_random_action(rng)
        return self.network.select_greedy_actions(state).item()

    def update_networks(self, rows: Tensor, rng: np.random.Generator) -> None:
        if self.step_count % TARGET_UPDATE_INTERVAL_STEPS == 0:
            self.learner.update_target_networks(1.0)
        self.learner.step_optimizer("critic", rows)
