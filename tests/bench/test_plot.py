from matplotlib.figure import Figure

from kgen.bench.plot import draw
from kgen.bench.results import Case, Results, summarise


def test_a_peer_has_one_look_of_its_own_in_every_panel(monkeypatch, tmp_path):
    peers = {f"peer {number}": 3.0 + number for number in range(12)}
    cases = [
        Case("softmax", topic, "a", 256, "v", 2.0, "copy", 1.0, dict(list(peers.items())[first:]))
        for topic, first in (("all", 0), ("some", 5))
    ]
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    draw(Results("H100", {}, cases, summarise(cases), {}), tmp_path / "plot.png")

    def look(points):
        return points.get_facecolor().tobytes(), points.get_paths()[0].vertices.tobytes()

    every, some = ({points.get_label(): look(points) for points in panel.collections} for panel in figures[0].axes)
    assert len(set(every.values())) == 12
    assert len(some) == 7 and some.items() <= every.items()
