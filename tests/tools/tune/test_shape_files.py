"""Files of shapes, as people and spreadsheets save them."""

import json

import pytest

import pantile as pt
from pantile.tools.tune import shapes

PLAIN = "m,n,k\n16,6144,4096\n2000,4096,14336\n"
CALLS = [[(16, 4096), (6144, 4096)], [(2000, 14336), (4096, 14336)]]
ROWS = [{"m": 16, "n": 6144, "k": 4096}, {"m": 2000, "n": 4096, "k": 14336}]


def shapes_of(call):
    return [spec.shape for spec in call.specs.values()]


@pytest.fixture
def read(tmp_path):
    def call(content, tokens=()):
        file = tmp_path / "shapes.txt"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return shapes.read(file, tokens)

    return call


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        *(PLAIN.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        PLAIN.replace("\n", "\r"),
        *(PLAIN.replace(",", separator) for separator in (";", "\t", ", ", "   ")),
        "name,m,n,k\nTür,16,6144,4096\né,2000,4096,14336".encode("cp1252"),
        "sep=;\nOur model;;\n;;\n K ; M (tokens);N\n\n4096;16;6144\n# large\n14336;2000;4096\n;;\n",
        'Tokens,In features,out_features\n"16","4,096","6,144"\n"2,000","14,336","4,096"\n',
        "m;n;k\n16;6.144;4.096\n2.000;4.096;14.336\n",
        "m;n;k\n16,0;6 144;4\u202f096\n2000,000;4'096;14336,0\n",
        'm,n,k\n16.000,6.144E+03,4096.0\n="2000",4_096,14336.\n',
        "m,n,k\n16,6.144E+03,4096\n2000,4096,1.4336e4\n",
        "m,n,k,\n16,6144,4096,\nk,n,m\n14336,4096,2000,,\n",
        "```\n| m | n | k |\n|--:|---|---|\n| 16 | 6144 | 4096 |\n| 2000 | 4096 | 14336 |\n```\n",
        "layer,m,n,k\na,16,6144,4096\nb,2000,4096,14336\nTotal,2016,10240,18432\n",
        "Op,Shapes\nLinear,16x4096 6144x4096\nlinear,2000 \u00d7 14336; 4096X14336\n",
        json.dumps(ROWS),
        json.dumps({"model": "ours", "shapes": ROWS}).encode("utf-16"),
        json.dumps({"qkv": ROWS[0], "down": {"M": "2,000", "N": 4096.0, "K": 14336}}),
        "\n".join(map(json.dumps, ROWS)),
        json.dumps([{"operator": "linear", "shapes": call} for call in CALLS]),
    ],
    ids=lambda content: ascii(content)[1:32],
)
def test_every_spelling_gives_the_same_calls(read, content):
    assert [(each.name, shapes_of(each)) for each in read(content)[0]] == [("linear", call) for call in CALLS]


def test_the_other_columns(read):
    header = "op,m,n,k,dtype,bias,backward,activation,dtpye\n"
    (first, second), notes = read(header + ",,8,4,torch.float16,TRUE,yes,GELU,x\nmatmul,2,8,4,BF16,0,,,", [1])
    assert (shapes_of(first), first.case.dtype, first.backward) == ([(1, 4), (8, 4), (8,)], pt.float16, True)
    assert first.case.options == {"activation": "gelu"}
    assert (shapes_of(second), second.case.dtype, second.backward, second.case.options) == (
        [(2, 4), (4, 8)],
        pt.bfloat16,
        False,
        {},
    )
    assert "'dtpye' is not used" in notes[0]
    assert [shapes_of(each)[0][0] for each in read('{"m": [1, 16], "n": 8, "k": 4}')[0]] == [1, 16]


@pytest.mark.parametrize(
    ("separator", "text", "value"),
    [
        (";", "0,125", 0.125),
        (",", '"0,125"', 0.125),
        ("\t", "0,125", 0.125),
        (";", "1,5E-05", 1.5e-5),
        (";", "0.125", 0.125),
        (",", "1.125", 1.125),
        (",", '"1,125"', 1125),
        (";", "\u22121 000,5", -1000.5),
        (",", "1e-6", 1e-6),
    ],
)
def test_options_read_as_sizes_do(read, separator, text, value):
    content = "op,shapes,eps\nrms_norm,8x8 8,".replace(",", separator) + text
    assert read(content)[0][0].case.options == {"eps": value}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN + "\n0,8,8\n8,4.5,8", r"line 5, column 1 \(m\): a size must.*\n.*line 6, column 2 \(n\).*'4.5'"),
        (PLAIN + "8,8", r"line 4, column 3 \(k\).*got nothing"),
        (PLAIN + "8,4,096,8", "line 4, column 4: the row has more cells"),
        (PLAIN + "8,1.43E+04,8", r"line 4, column 2 \(n\): '1.43E\+04' is rounded"),
        (PLAIN + "2.000,8,8", "'2.000' may be 2000 or 2"),
        ("m;n;k\n2,000;8;8", "'2,000' may be 2000 or 2"),
        ('name,m,n,k\n"a,8,8,8\nb,8,8,8\n', "line 2: a quotation mark is never closed"),
        ("m,n,k,N\n1,2,3,4", r"column 4 \(N\): n is given twice"),
        ("m,n,k,dtype\n1,2,3,fp12", r"column 4 \(dtype\): a dtype must"),
        ("m,n,k,bias\n1,2,3,maybe", r"column 4 \(bias\): expected yes or no"),
        ("op,m,n,k\nlinaer,1,2,3", r"column 1 \(op\): operator must be one of"),
        ("op,m,n,k\nsoftmax,1,2,3", "softmax needs shapes"),
        ("op,shapes\n,8x8 8", r"column 1 \(op\): a row with shapes must name its operator"),
        ("n,k\n2,3", "line 2: m is missing, and --tokens is not given"),
        ("16,6144,4096", "has no header"),
        ("m,n,k\n", "holds no shapes"),
        ("", "holds no shapes"),
        ("m;n;k\n8;4\xa0096;8".encode("cp1252"), r"column 2 \(n\).*save it as UTF-8"),
        ('{"m": 1, "n": 2, "k": 3, "n": 4}', "'n' is given twice"),
        ("op;shapes;eps\nrms_norm;8x8 8;1,125", "'1,125' may be 1125 or 1.125"),
        (b"PK\x03\x04", "is a workbook"),
        (PLAIN.encode("utf-16")[:-1], "is damaged"),
        ('[{"m": 1, "n": 2, "k": 3},\n {"m": true, "n": 2, "k": 3}]', r"\[1\]\['m'\]: a size must"),
        ('[{"m": NaN, "n": 2, "k": 3}]', r"\[0\]\['m'\]: a size must"),
        ('[{"m": 1, "n": 2, "k": 3},\n', "line 2, column 1: not JSON"),
        ("[[1, 2, 3]]", r"\[0\]: expected an object"),
        ('{"hidden_size": 64}', "--tokens"),
    ],
    ids=lambda value: ascii(value)[1:24],
)
def test_errors_name_the_place(read, content, words):
    with pytest.raises(ValueError, match=f"shapes.txt.*{words}"):
        read(content)


def test_a_models_config(read):
    llama = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    llama |= {"vocab_size": 128256, "head_dim": None}
    weights = [(4096, 4096), (1024, 4096), (6144, 4096), (4096, 4096), (14336, 4096), (28672, 4096), (4096, 14336)]
    for config in (llama | {"torch_dtype": "float16"}, {"text_config": llama, "dtype": "float16", "hidden_size": 7}):
        calls, _ = read(json.dumps(config), [1, 16])
        expected = [[(m, k), (n, k)] for m in (1, 16) for n, k in (*weights, (128256, 4096))]
        assert [shapes_of(each) for each in calls] == expected
        assert {each.case.dtype for each in calls} == {pt.float16}
    calls, notes = read(json.dumps(llama | {"num_experts": 8, "model_type": "qwen2_moe"}), [1])
    assert [len(shapes_of(each)) for each in calls] == [3, 3, 3, 2, 2]
    assert "experts' layers are left out" in notes[0]
    with pytest.raises(ValueError, match="has no num_attention_heads"):
        read('{"hidden_size": 64}', [1])
