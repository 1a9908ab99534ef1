import pytest
from gymnasium.utils.env_checker import check_env

from worldmodel_rl import UserError
from worldmodel_rl.envs.gym.atari import AtariEnv, get_game_id


@pytest.mark.parametrize("name", ["MsPacman", "ms_pacman", "Ms. Pac-Man"])
def test_get_game_id_ignores_case_and_punctuation(name):
    assert get_game_id(name) == "ms_pacman"


def test_unknown_game_error_suggests_close_match():
    with pytest.raises(UserError, match=r"'pnog'\. Did you mean 'pong'"):
        get_game_id("pnog")


@pytest.mark.filterwarnings("ignore")
def test_atari_env_passes_gymnasium_checker():
    check_env(AtariEnv("pong", max_num_noops=0), skip_render_check=True)


def test_episode_is_full_game_with_frame_skip_of_four():
    env = AtariEnv("pong", max_num_noops=0)
    env.reset(seed=0)
    rewards = []
    terminated = False
    while not terminated:
        _, reward, terminated, _, _ = env.step(0)
        rewards.append(reward)
    assert (sum(rewards), len(rewards)) == (-21, 3056 / 4)
