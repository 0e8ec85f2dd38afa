"""Tests of the melt pool solver, the reward landscape, the environment and the black-box optimizers."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.optimize import brentq, minimize_scalar

from porelab.core.specs.process import AgentSpec, ProcessSettings
from porelab.process.black_box_optimizers import DifferentialEvolution, RandomSearch
from porelab.process.eagar_tsai import compute_diffusivity_m2_s, solve_melt_pool
from porelab.process.environment import LPBF, evaluate_greedy_policy
from porelab.process.landscape import get_reward_landscape
from porelab.process.optimum import compute_optimum


@pytest.mark.parametrize(
    ("alloy", "beam", "expected"),
    [
        ("316L", (200, 800, 80), (109.48, 45.953, 314.38)),
        ("316L", (100, 1500, 80), (72.848, 19.124, 146.37)),
        ("316L", (400, 300, 80), (232.56, 112.54, 632.27)),
        ("316L", (352.66, 1489.4, 80), (108.53, 45.774, 522.74)),
        ("316L", (50, 1500, 200), (0, 0, 0)),
        ("Ti-6Al-4V", (280, 1200, 100), (129.57, 52.313, 316.80)),
        ("IN718", (285, 960, 67), (121.21, 55.547, 436.52)),
        ("AlSi10Mg", (370, 1300, 100), (238.59, 112.92, 399.04)),
    ],
)
def test_solve_melt_pool_matches_adaptive_quadrature(alloy, beam, expected):
    assert np.array(solve_melt_pool(ProcessSettings(material=alloy), *beam)) == pytest.approx(expected, rel=1e-4)


def test_solve_melt_pool_matches_rosenthal_for_a_narrow_beam():
    process = ProcessSettings()

    def solve_radius_m(x):
        def compute_residual(r):
            distance = np.hypot(x, r)
            return (
                0.35
                * 200
                / (2 * np.pi * 26.9 * distance)
                * np.exp(-0.8 * (distance + x) / (2 * compute_diffusivity_m2_s(process)))
                - 1430
            )

        return brentq(compute_residual, 0, 1e-3, xtol=1e-14)

    radius_um = (
        -1e6 * minimize_scalar(lambda x: -solve_radius_m(x), bounds=(-2.8e-4, -1e-6), options={"xatol": 1e-9}).fun
    )
    assert np.array(solve_melt_pool(process, 200, 800, 1)[:2]) == pytest.approx([2 * radius_um, radius_um], rel=2e-4)


def test_solve_melt_pool_satisfies_invariants_over_all_allowed_parameters():
    beams = np.exp(np.random.default_rng(0).uniform(np.log([1, 10, 1]), np.log([20_000, 20_000, 5000]), (1500, 3))).T
    width, depth, length = solve_melt_pool(ProcessSettings(), *beams)
    assert (depth <= 0.5001 * width).all() and (width <= 1.0001 * length).all() and 0.3 < (depth > 0).mean() < 0.9
    assert (solve_melt_pool(ProcessSettings(), 1.1 * beams[0], *beams[1:]).depth_um >= depth).all()


@pytest.mark.parametrize(("settings", "tolerance"), [({}, 2e-4), ({"min_power_w": 5.0, "spot_um": 200.0}, 5e-3)])
def test_interpolated_pools_match_the_solver_including_bounds_without_melting(settings, tolerance):
    process = ProcessSettings(**settings)
    power, speed = np.random.default_rng(0).uniform([200, 300], [400, 1500], (50, 2)).T
    assert np.array(get_reward_landscape(process).interpolate_melt_pool(power, speed)) == pytest.approx(
        np.array(solve_melt_pool(process, power, speed)), rel=tolerance
    )
    assert np.isfinite(get_reward_landscape(process).compute_reward(*get_reward_landscape(process).make_grid(9))).all()


@pytest.mark.parametrize(
    ("reward", "expected_rewards", "best_step_reward", "best_return"),
    [
        ("printed", [4.4942, 4.7882, 3.9944], 5.663, 279.7),
        ("window", [8.3564, 4.9033, 7.9944], 9.100, 453.4),
        ("printable", [5.8242, 2.9032, 5.9888], 8.905, 436.5),
    ],
)
def test_rewards_and_optima_match_reference_values(reward, expected_rewards, best_step_reward, best_return):
    landscape = get_reward_landscape(ProcessSettings(reward=reward))
    assert landscape.compute_reward(*np.array([[200, 800, 100], [100, 1500, 150], [400, 300, 50]]).T) == pytest.approx(
        expected_rewards, abs=1e-4
    )
    optimum = compute_optimum(landscape)
    assert (optimum.best_step_reward, optimum.best_return) == pytest.approx((best_step_reward, best_return), rel=3e-4)


def test_random_return_matches_a_simulated_random_policy():
    landscape, rng = get_reward_landscape(ProcessSettings()), np.random.default_rng(0)
    mean_return = np.mean(
        [evaluate_greedy_policy(landscape, lambda positions: rng.uniform(-1, 1, positions.shape))[0] for _ in range(40)]
    )
    assert mean_return == pytest.approx(compute_optimum(landscape).random_return, abs=2)


@pytest.mark.parametrize("discrete", [False, True])
def test_environment_passes_gymnasium_check_env(discrete):
    check_env(gymnasium.make("porelab/LPBF-v0", discrete=discrete, material="IN718").unwrapped)


def test_environment_scales_actions_clips_positions_and_truncates_after_50_steps():
    environment = LPBF()
    initial_position, _ = environment.reset(seed=3)
    steps = [environment.step([5.0, -1.0, 0.0]) for _ in range(50)]
    assert steps[0][0] == pytest.approx(np.clip(initial_position + np.array([0.2, -0.2, 0]), -1, 1), abs=1e-6)
    assert steps[-1][1] == pytest.approx(environment.landscape.compute_reward(400, 300, 100 + 50 * initial_position[2]))
    assert [step[2:4] for step in steps] == [(False, False)] * 49 + [(False, True)]


@pytest.mark.parametrize(("optimizer_class", "tolerance"), [(RandomSearch, 0.01), (DifferentialEvolution, 1e-4)])
def test_black_box_optimizer_uses_the_agent_budget_and_approaches_the_optimum(optimizer_class, tolerance):
    optimizer = optimizer_class(AgentSpec(episodes=30))
    assert len(optimizer.train_episodes(30)[0]) == 30 and optimizer.rewards.size == 1500
    final_position = evaluate_greedy_policy(optimizer.landscape, optimizer.select_greedy_actions)[1]
    assert optimizer.landscape.compute_position_reward(final_position) == pytest.approx(9.1004, rel=tolerance)
