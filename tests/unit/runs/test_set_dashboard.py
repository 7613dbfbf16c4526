from unittest.mock import Mock

from sae.runs.set_dashboard import SetDashboard


def list_logged_events(logger):
    return [(call.args[0]["event"], call.args[0]["step"]) for call in logger.log.call_args_list]


def test_set_dashboard_orders_delayed_records_by_step():
    logger = Mock()
    dashboard = SetDashboard(logger, ["a", "b"])

    for name, step in [("a", 1), ("a", 2), ("b", 1), ("a", 3), ("b", 2)]:
        dashboard.log(name, {"event": "train", "step": step})

    assert list_logged_events(logger) == [("a/train", 1), ("b/train", 1), ("a/train", 2), ("b/train", 2)]
    dashboard.close(None)
    assert list_logged_events(logger)[4:] == [("a/train", 3)]


def test_set_dashboard_does_not_wait_for_removed_member():
    logger = Mock()
    dashboard = SetDashboard(logger, ["a", "b"])

    dashboard.remove_member("b")
    dashboard.log("a", {"event": "train", "step": 1})

    assert list_logged_events(logger) == [("a/train", 1)]
