import pytest

from mfgnn.graphs.loading import load

# The graphs of the TU sample.
TEXT = """4
3 1
0 1 1 1.5
7 2 0 2 -2
0 1 1 30
3 2
3 1 1 4
0 1 0 5
7 0 6
2 2
7 0 7
3 0 8
3 1
0 2 1 2 9
0 2 0 2 10
3 2 0 1 11
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "toy.txt").write_bytes(text.encode())
        return load(tmp_path / "toy.txt", **options)

    return read


@pytest.mark.parametrize("attributes", [False, True])
def test_it_agrees_with_the_tu_format(read, write_tu, reformat, attributes):
    data = read(reformat(TEXT), attributes=attributes)
    expected = load(write_tu(), attributes=attributes)
    assert (data.fingerprint(), data.schema) == (expected.fingerprint(), expected.schema)


def test_edges_are_cleaned(read):
    untidy = read("1\n3 1\n0 3 0 1 1\n1 0\n1 1 1\n")
    assert untidy.fingerprint() == read("1\n3 1\n0 1 1\n1 2 0 2\n1 1 1\n").fingerprint()


def test_classes_may_be_words_and_empty_graphs_dropped(read):
    text = "3\n1 toxic\n0 0\n0 toxic\n1 safe\n1 0\n"
    with pytest.raises(ValueError, match="1 graph with no nodes: number 2"):
        read(text)
    data = read(text, drop_empty=True)
    assert (data.classes, data.labels.tolist()) == (("safe", "toxic"), [1, -1])


def test_equal_tags_are_no_features(read):
    with pytest.warns(UserWarning, match="no node features"):
        assert read("1\n2 1\n0 1 1\n0 1 0\n").schema.max_degree is not None
    assert read("1\n2 1\n0 1 1 0.5\n0 1 0 2\n").graphs.nodes.tolist() == [[0.5], [2]]
    assert read("1\n1 1\n0 0\n", like=read(TEXT)).graphs.nodes.tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4\n3 1", "5\n3 1", "truncated: it ends at line 16, after 4 of 5 graphs"),
        ("4\n3 1", "3\n3 1", "line 13: the file continues"),
        ("4\n3 1", "source,target\n3 1", "line 1: expected the number of graphs"),
        ("3 2\n", "2 2\n", "line 9: expected 'nodes class'"),
        ("3 2\n", "3 two\n", "line 6: the class 'two'"),
        ("0 1 0 5", "0 1 3 5", "line 8: node 3 does not exist"),
        ("0 1 0 5", "0 1 -1 5", "line 8: node -1 does not exist"),
        ("0 1 0 5", "0 4 0 5", "line 8: fewer neighbours"),
        ("0 1 0 5", "0 1 0", "line 8: most nodes have 1 attributes"),
        ("0 1 0 5", "0 1 x 5", "line 8: 'x' is not a number"),
        ("0 1 0 5", "0 1 0 nan", "line 8: an attribute is not finite"),
    ],
)
def test_a_bad_line_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=f"toy.txt.*{message}"):
        read(TEXT.replace(old, new), attributes=True)


def test_every_truncation_is_refused(read):
    ring = "".join(f"{node % 2} 2 {(node + 1) % 12} {(node - 1) % 12}\n" for node in range(12))
    text = "6\n" + f"12 1\n{ring}" * 6
    assert read(text).num_edges == 72
    for cut in [*range(0, len(text) - 30, 7), *range(len(text) - 30, len(text) - 1)]:
        with pytest.raises(ValueError, match=r"toy.txt.*line"):
            read(text[:cut])
