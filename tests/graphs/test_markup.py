"""GraphML and GML."""

import pytest

from mfgnn.errors import InputError
from mfgnn.graphs.loading import load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GRAPHML = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="a" for="node" attr.name="age" attr.type="double"><default>30</default></key>
<key id="c" for="node" attr.name="club" attr.type="string"/>
<key id="w" for="edge" attr.name="weight" attr.type="double"/>
<graph edgedefault="undirected">
<node id="Ada"><data key="a">36</data><data key="c">chess</data></node>
<node id="Bo"><data key="c">golf</data></node>
<node id="Cy"><data key="a">29</data></node>
<edge source="Ada" target="Cy"><data key="w">2.5</data></edge>
<edge source="Bo" target="Cy"/>
</graph></graphml>"""
GML = """graph [
node [ id 7 label "Ada" age 36 club "chess" ]
node [ id 3 label "Bo" age 30 club "golf" ]
node [ id 5 label "Cy" age 29 ]
edge [ source 7 target 5 value 2.5 ] edge [ source 3 target 5 ] ]"""


@pytest.fixture
def read(write_files):
    def read(text, **options):
        name = "graph.graphml" if text.startswith("<") else "graph.gml"
        return load(write_files({name: text}) / name, label="club", **options)

    return read


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [(GRAPHML, {}, ["Ada", "Bo", "Cy"]), (GML, {"weight_column": "value"}, ["7", "3", "5"])],
    ids=["graphml", "gml"],
)
def test_attributes_serve_as_columns(read, weighted_edges, text, options, ids):
    data = read(text, **options)
    assert (data.ids.tolist(), data.raw_labels.tolist()) == (ids, ["chess", "golf", None])
    assert data.graphs.nodes.tolist() == [[36], [30], [29]]
    assert weighted_edges(data) == {(0, 2): 2.5, (1, 2): 1}


def test_dropped_directions_give_one_warning(read):
    with pytest.warns(UserWarning, match="is directed: 2 of 2 edges") as caught:
        assert read(GRAPHML.replace("undirected", "directed")).num_edges == 2
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (GRAPHML, 'source="Bo"', 'source="Eve"', "'Eve' is declared 0 times"),
        (GRAPHML, "<edge ", '<node id="Bo"/><edge ', "'Bo' is declared 3 times"),
        (GRAPHML, "</graph>", '</graph><graph edgedefault="undirected"/>', "holds 2 graphs"),
        (GRAPHML, "</graphml>", "", "not valid GraphML: no element found: line 12"),
        (GRAPHML, ">36<", ">old<", "not valid GraphML: .*'old'"),
        (GRAPHML, '"club"', '"team"', "no column 'club'. Its columns are .*'team'"),
        (GML, "source 3", "source 4", "not valid GML: .*undefined source 4"),
        (GML, " age 29", "", "node '5': the value of 'age' is missing"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, old, new, message):
    with pytest.raises(InputError, match=message):
        read(text.replace(old, new))
