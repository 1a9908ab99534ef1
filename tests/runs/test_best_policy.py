from worldmodel_rl.runs.best_policy import find_best_epoch


def make_epoch_metrics():
    return [{"epoch": epoch, "real/return": value} for epoch, value in enumerate([9, 2, 5, 4], 1)]


def test_model_based_real_return_selects_previous_epoch():
    assert find_best_epoch(make_epoch_metrics(), model_free=False) == (2, "real/return")


def test_model_free_real_return_selects_same_epoch():
    assert find_best_epoch(make_epoch_metrics(), model_free=True) == (1, "real/return")


def test_evaluation_return_takes_precedence():
    epoch_metrics = make_epoch_metrics()
    epoch_metrics[3]["eval/return"] = -1
    assert find_best_epoch(epoch_metrics, model_free=False) == (4, "eval/return")


def test_best_epoch_defaults_to_last_without_returns():
    assert find_best_epoch([{"epoch": 1}, {"epoch": 2}], model_free=False) == (2, None)
