"""Damaged model files give a ValueError that names the cause."""

import json
import pickle
import random
import re
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from deeptlf_runtime import importers
from deeptlf_runtime.importers import cbm
from tests.runtime.importers.probes import (
    assert_same_ensemble,
    classes,
    import_file,
    plain_table,
    routing,
)

FORMATS = [
    *("xgboost.json", "xgboost.ubj", "lightgbm.txt"),
    *("SymmetricTree.json", "SymmetricTree.cbm", "Lossguide.json", "Lossguide.cbm"),
    *("labels.json", "labels.cbm"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The bytes of a small model, by file name."""
    folder = tmp_path_factory.mktemp("models")
    X, y = plain_table()
    X[:, 1] = classes(y, 5)
    y = classes(y + 2 * X[:, 0], 3)

    def save(name):
        path, (library, suffix) = folder / name, name.split(".")
        if path.exists():
            pass
        elif library == "xgboost":
            model = pytest.importorskip("xgboost").XGBClassifier(
                n_estimators=1, max_depth=3, enable_categorical=True, feature_types=["q", "c", "q"]
            )
            model.fit(X, y).get_booster().save_model(path)
        elif library == "lightgbm":
            model = pytest.importorskip("lightgbm").LGBMClassifier(
                n_estimators=1,
                min_child_samples=5,
                min_data_per_group=1,
                cat_smooth=0,
                max_cat_to_onehot=9,
                verbose=-1,
                n_jobs=1,
            )
            model.fit(X, y, categorical_feature=[1]).booster_.save_model(path)
        else:
            model = pytest.importorskip("catboost").CatBoostClassifier(
                2, depth=3, verbose=0, thread_count=1, allow_writing_files=False
            )
            if library == "labels":
                model.set_params(max_ctr_complexity=2)
                rows = np.column_stack([3 * X[:, 0], X[:, 1], y > 1]).astype(int)
                model.fit(rows, y, cat_features=[1, 2])
            else:
                model.set_params(grow_policy=library).fit(X, y)
            for key in list(model.get_metadata().keys()):
                del model.get_metadata()[key]
            model.save_model(str(path), format=suffix)
        return path.read_bytes()

    return save


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "model").write_bytes(data)
        return import_file(tmp_path / "model")

    return load


@pytest.mark.parametrize("name", FORMATS)
def test_truncated(saved, load, name):
    data = saved(name).rstrip()
    for size in [*np.linspace(10, len(data) - 1, 40).astype(int)]:
        with pytest.raises(ValueError, match="truncated"):
            load(data[:size])


WORDS = [b"-1", b"0", b"1", b"7", b"2147483648", b"9" * 30, b"1e400", b"0.5", b"NaN", b"null"]
WORDS += [b"[]", b"{}", b'"x"', b"true", b"[[0]]", b""]


def mutations(data, binary, count):
    rng = random.Random(0)
    tokens = [m.span() for m in re.finditer(rb'-?\d[\d.eE+-]*|"\w*"|\[[^][]*\]', data)]
    for _ in range(count):
        if binary:
            start = rng.randrange(len(data))
            end, word = start + 1, bytes([rng.choice([0, 1, 127, 255, rng.randrange(256)])])
        else:
            (start, end), word = rng.choice(tokens), rng.choice(WORDS)
        yield data[:start] + word + data[end:]


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("name", FORMATS)
def test_fuzzed_files_are_refused_or_usable(saved, load, name):
    refused = 0
    for data in mutations(saved(name), name.endswith(("ubj", "cbm")), 250):
        try:
            ensemble = load(data)
        except ValueError:
            refused += 1
            continue
        if ensemble.rules.n_features < 100:
            served, rows = routing(ensemble), np.ones((2, ensemble.rules.n_features), int)
            assert served.predict_leaves(rows).min() >= 0
            assert len(served.predict_margin(rows)) == 2
    assert refused > 20


@pytest.mark.parametrize(
    ("field", "node", "value", "cause"),
    [
        ("left_children", 1, 0, "cycle"),
        ("right_children", 0, 1, "shared|parent"),
        ("left_children", 0, 99, "child.*out of range"),
        ("left_children", 0, -7, "child.*out of range"),
        ("left_children", 0, 2**32 + 1, "child.*out of range"),
        ("left_children", 0, -1, "inconsistent"),
        ("left_children", 0, 1.5, "left_children is not a list of integers"),
        ("split_indices", 0, 3, "feature 3 is out of range"),
        ("split_indices", 0, -1, "feature -1 is out of range"),
        ("split_type", -1, 1, "categories"),
        ("split_conditions", slice(1), [], "split_conditions has length"),
        ("split_conditions", slice(None), None, "threshold is NaN"),
    ],
)
def test_inconsistent_xgboost(saved, load, field, node, value, cause):
    document = json.loads(saved("xgboost.json"))
    values = document["learner"]["gradient_booster"]["model"]["trees"][0][field]
    values[node] = [np.nan] * len(values) if value is None else value
    with pytest.raises(ValueError, match=cause):
        load(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r"left_child=\S+", "left_child=0", "cycle"),
        (r"left_child=\S+", "left_child=99", "child is out of range"),
        (r"left_child=\S+", "left_child=-99", "child is out of range"),
        (r"split_feature=\S+", "split_feature=3", "feature 3 is out of range"),
        (r"\nthreshold=\S+ ", "\nthreshold=", "threshold has length"),
        (r"\nthreshold=\S+", "\nthreshold=x", "threshold is damaged"),
        (r"leaf_value=.*", "", "lacks the field 'leaf_value'"),
        (r"(?s)Tree=1.*?(Tree=2)", r"\1", "inconsistent"),
        (r"cat_boundaries=0", "cat_boundaries=5", "cat_boundaries"),
    ],
)
def test_inconsistent_lightgbm(saved, load, pattern, replacement, cause):
    with pytest.raises(ValueError, match=cause):
        load(re.sub(pattern, replacement, saved("lightgbm.txt").decode(), count=1).encode())


def test_inconsistent_catboost(saved, load):
    for edit, cause in [
        (lambda tree: tree["splits"][0].update(float_feature_index=3), "feature.*out of range"),
        (lambda tree: tree["splits"][0].update(split_type="Other"), "unknown type 'Other'"),
        (lambda tree: tree["leaf_values"].pop(), "leaf_values"),
        (lambda tree: tree.update(splits=tree["splits"] * 20), "depth 60"),
    ]:
        document = json.loads(saved("SymmetricTree.json"))
        edit(document["oblivious_trees"][0])
        with pytest.raises(ValueError, match=cause):
            load(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("lightgbm.txt", r"num_cat=\d+", "num_cat=100000000"),
        ("lightgbm.txt", r"(cat_boundaries=.* )\d+\n.*", r"\g<1>9000\ncat_threshold=ONES"),
        ("xgboost.json", r'"num_class":"3"', '"num_class":"1000000"'),
        ("xgboost.json", r'"left_children":\[', '"left_children":[LONG,'),
        ("Lossguide.json", r'"value":\s*\[', '"value":[LONG,'),
        ("labels.json", r'"hash_stride":\s*\d+', '"hash_stride":100000000'),
        ("labels.json", r'"flat_feature_index":\s*0', '"flat_feature_index":1048575'),
        ("xgboost.json", r'"attributes":\{', r'"attributes":{"best_iteration":"-1000000000"'),
    ],
)
def test_small_file_takes_little_memory(saved, load, name, pattern, replacement):
    replacement = replacement.replace("LONG", f'"{"x" * 5000}"' + ",0" * 5000)
    replacement = replacement.replace("ONES", " 4294967295" * 9000)
    data = re.sub(pattern, replacement, saved(name).decode()).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="cannot read the model file"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_one_long_set_of_categories_among_many_short_ones(monkeypatch, saved, load):
    monkeypatch.setattr(importers, "_FREE_BYTES", 50_000)
    monkeypatch.setattr(importers, "_BYTES_A_BYTE", 0)
    document = json.loads(saved("xgboost.json"))
    model = document["learner"]["gradient_booster"]["model"]
    del model["iteration_indptr"]
    short = model["trees"][0]
    sizes = [*short["categories_sizes"][:-1], short["categories_sizes"][-1] + 4_000]
    long = {"categories": [*short["categories"], *range(9, 4_009)], "categories_sizes": sizes}

    def data(n_trees):
        model.update(trees=[short | long] + [short] * (n_trees - 1), tree_info=[0] * n_trees)
        model["gbtree_model_param"]["num_trees"] = str(n_trees)
        return json.dumps(document).encode()

    assert len(load(data(3)).trees.category_node) > 4_000
    with pytest.raises(ValueError, match="limit for a file of its size"):
        load(data(300))


# The parts that say nothing of trees, labels or links.
FREE_FORM = re.compile(r"attributes|model_info$|objective/\w+_param|ctr_data$|cat_features_hash")


def parts(value, path=""):
    """Each object of a document, with the keys that lead to it."""
    if isinstance(value, dict):
        yield path, value
        for key, inner in value.items():
            yield from parts(inner, f"{path}/{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from parts(inner, path)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.endswith("json")])
def test_an_unknown_key_is_refused_by_name_unless_its_part_is_free_form(saved, load, name):
    document = json.loads(saved(name))
    for path, part in dict(parts(document)).items():
        part["novelty"] = "1"
        data = json.dumps(document).encode()
        del part["novelty"]
        if FREE_FORM.search(path):
            assert len(load(data).trees.feature)
            continue
        with pytest.raises(ValueError, match="unknown key 'novelty'"):
            load(data)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "named"),
    [
        ("lightgbm.txt", "num_class=", "novelty=1\nnum_class=", "key 'novelty'"),
        ("lightgbm.txt", "shrinkage=", "novelty=1\nshrinkage=", "key 'novelty'"),
        ("lightgbm.txt", r"version=v\d", "version=v5", "version 'v5'"),
        ("lightgbm.txt", r"decision_type=\d+", "decision_type=18", "decision_type 18"),
        ("xgboost.json", r'"split_type":\[\d', '"split_type":[2', "split_type 2"),
        ("xgboost.json", r'"default_left":\[\d', '"default_left":[2', "default_left 2"),
        ("xgboost.json", '"name":"gbtree"', '"name":"gbforest"', "name 'gbforest'"),
        ("xgboost.json", r'"feature_types":\["q"', '"feature_types":["t"', "value 't'"),
        ("SymmetricTree.json", '"AsIs"', '"AsMean"', "nan_value_treatment 'AsMean'"),
        ("labels.json", "cat_feature_value", "cat_feature_rank", "element 'cat_feature_rank'"),
        ("labels.json", "Borders", "Medians", "ctr_type 'Medians'"),
        ("labels.cbm", "Model_v1", "Model_v2", "version 'FlabuffersModel_v2'"),
    ],
)
def test_an_unknown_value_is_refused_by_name(saved, load, name, pattern, replacement, named):
    with pytest.raises(ValueError, match=f"unknown .*{named}"):
        load(re.sub(pattern.encode(), replacement.encode(), saved(name)))


def test_an_unknown_field_of_a_binary_catboost_file(saved, load):
    data = saved("SymmetricTree.cbm")
    trees = cbm.root(data).table(1)
    size = trees._read("<u2", trees.layout)
    layout = struct.pack("<H", 44) + trees.data[trees.layout + 2 : trees.layout + size]
    core = bytearray(trees.data + layout.ljust(42, b"\0") + struct.pack("<H", 4))
    core[trees.start : trees.start + 4] = struct.pack("<i", trees.start - len(trees.data))
    with pytest.raises(ValueError, match="unknown key 'field 19'"):
        load(cbm.MAGIC + struct.pack("<I", len(core)) + core)


def test_a_new_lightgbm_parameter_is_harmless(saved, load):
    data = saved("lightgbm.txt").replace(b"\nparameters:", b"\nparameters:\n[novelty: 1]")
    assert_same_ensemble(load(data), load(saved("lightgbm.txt")))


OLD_XGBOOST = bytes(132) + struct.pack("<Q10sQ6s", 10, b"reg:linear", 6, b"gbtree")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps({}), "pickle"),
        (b"a,b\n1,2\n", "format is unknown"),
        (b'[{"nodeid": 0}]', "dump_model"),
        (b'{"tree_info": []}', "dump_model"),
        (b'{"learner": ' + b"[" * 100_000, "damaged"),
        (b"{i\x01a" + b"[" * 100_000, "damaged"),
        (b"{i\x01a[$d#L\x7f" + b"\xff" * 7, "truncated"),
        (b"\x80\0\0?" + OLD_XGBOOST, "old binary format.*save_model"),
        (b"binf\0\0\0?" + OLD_XGBOOST, "old binary format.*save_model"),
    ],
    ids=range(10),
)
def test_other_files(load, data, cause):
    with pytest.raises(ValueError, match=cause):
        load(data)


def test_files_that_are_not_worth_reading(tmp_path):
    path = tmp_path / "model"
    for size, cause in [(2**32 + 1, "the limit is 4,294,967,296"), (2**32, "format is unknown")]:
        with path.open("wb") as file:
            file.truncate(size)
        with pytest.raises(ValueError, match=cause):
            import_file(path)
    with pytest.raises(ValueError, match="not a file"):
        import_file(tmp_path)
    with pytest.raises(FileNotFoundError):
        import_file(tmp_path / "absent")
    with pytest.raises(TypeError, match="path of a model file, got a bytes"):
        import_file(b"tree")


def with_vectors(data, vectors):
    """A .cbm file in which these slots of the trees' table point at new int32 vectors."""
    trees = cbm.root(data).table(1)
    core = bytearray(trees.data)
    for slot, values in vectors(trees).items():
        at = trees._field(slot)
        core[at : at + 4] = struct.pack("<I", len(core) - at)
        core += struct.pack("<I", len(values)) + np.asarray(values, "<i4").tobytes()
    core += trees.data  # offsets point forwards, so a new vector can only refer to this copy
    return cbm.MAGIC + struct.pack("<I", len(core)) + core


def test_small_catboost_file_that_stands_for_billions_of_nodes(saved, load):
    count = 50_000
    deep = {1: np.zeros(16 * count), 2: [16] * count, 3: 16 * np.arange(count)}
    with pytest.raises(ValueError, match="do not match its depths"):
        load(with_vectors(saved("SymmetricTree.cbm"), lambda trees: deep))


def test_catboost_features_that_share_their_borders(saved, load):
    def copies_of_the_first(trees):
        return {5: trees.tables(5)[0].start + 4 * np.arange(1000, 0, -1)}

    with pytest.raises(ValueError, match="overlap"):
        load(with_vectors(saved("SymmetricTree.cbm"), copies_of_the_first))


def test_chain_ten_thousand_levels_deep(saved, load):
    depth = 10_000
    document = json.loads(saved("xgboost.json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    node = np.arange(2 * depth + 1)
    inner = (node % 2 == 0) & (node < 2 * depth)
    tree["tree_param"]["num_nodes"] = str(len(node))
    tree |= {key: [] for key in tree if key.startswith("categories")}
    tree |= {key: [0] * len(node) for key in ("split_indices", "split_type", "default_left")}
    tree["sum_hessian"] = [1] * len(node)
    tree["left_children"] = np.where(inner, node + 1, -1).tolist()
    tree["right_children"] = np.where(inner, node + 2, -1).tolist()
    tree["split_conditions"] = (node / 2).tolist()
    ensemble = load(json.dumps(document).encode())
    leaves = routing(ensemble).predict_leaves([[-1, 0, 0], [4999.5, 0, 0], [1e9, 0, 0]])
    assert leaves[:, 0].tolist() == [1, 10_001, 20_000]


def test_files_need_no_tree_library(saved, tmp_path):
    for name in FORMATS:
        (tmp_path / name).write_bytes(saved(name))
    script = (
        "import sys; from deeptlf_runtime import TreeModel\n"
        "for model in map(TreeModel.from_file, sys.argv[1:]):\n"
        "    assert model.predict_margin([[0, 1, 1]]).shape == (1, 3)\n"
        "assert not {'xgboost', 'lightgbm', 'catboost', 'sklearn', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("options", [{"n_rounds": 1.5}, {"n_rounds": True}, {"missing": "NA"}])
def test_options_are_checked(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        importers.import_model(importers.ModelFile("model.json", b""), **options)
