from imkern.tools.warp.solve.patience import Patience


def turns(factor):
    patience, count = Patience(5, 0.9), 0
    while not patience.stalled and count < 99:
        patience.record(factor ** (count := count + 1))
    return count


def test_small_gains_add_up():
    assert (turns(0.97), turns(0.99)) == (99, 1 + 5)


def test_more_rows_start_the_count_again():
    patience = Patience(2, 0.9)
    for shortfall in 1, 1:
        patience.record(shortfall)
    patience.reset()
    patience.record(7)
    assert not patience.stalled
