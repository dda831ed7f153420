from f3.processor.journal.records import Activation
from f3.processor.journal.served import Served


def test_a_plans_id_does_not_depend_on_the_changes_that_led_to_it():
    first = Served().after(0, Activation(), {"feature/a@1": b"a", "feature/b@1": b"b", "model/m@1": b"m"})
    second = first.after(1, Activation(dropped=("feature/a@1",)), {"feature/b@1": b"mended", "feature/c@1": b"c"})
    whole = Served(7, Activation(), {"model/m@1": b"m", "feature/c@1": b"c", "feature/b@1": b"mended"})
    assert first.id != second.id == whole.id
    assert second.feature_count == 2
