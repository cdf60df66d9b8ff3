"""Reading XLA's replica groups. test/frameworks/test_jax.py compares this with XLA itself."""

import pytest
import wigwag
from wigwag._jax.replica_groups import groups_in


def line(groups: str, kind: str = "all-reduce", flag: str = ", use_global_device_ids=true") -> str:
    instruction = f"  ROOT %x.1 = (f32[2]{{0}}, f32[]) {kind}(%y)"
    return f"{instruction}, channel_id=1, replica_groups={groups}{flag}"


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{{0,2},{1}}", [(0, 2), (1,)]),
        ("{}", [(0, 1, 2, 3)]),
        ("[2,2]<=[4]", [(0, 1), (2, 3)]),
        ("[3,2]<=[2,3]T(1,0)", [(0, 3), (1, 4), (2, 5)]),
        ("mesh['x'=2,'one'=1,'y'=3] {'x'}", [(0, 3), (1, 4), (2, 5)]),
        ("mesh['x'=2,'one'=1,'y'=3] {'y','one','x'}", [(0, 3, 1, 4, 2, 5)]),
        ("mesh['x'=8] {'x':(2)2}", [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ("mesh['x'=8] {'x':(4)2,'x':(1)2}", [(0, 4, 1, 5), (2, 6, 3, 7)]),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", [(0, 2), (1, 3)]),
        ("mesh['x'=2,'y'=2], device_ids=(3,0,1,2) {'y'}", [(3, 0), (1, 2)]),
    ],
)
def test_each_spelling(text: str, groups: list[tuple[int, ...]]) -> None:
    assert groups_in(line(text), 4) == groups


def test_a_program_gives_each_group_once_and_in_order() -> None:
    program = [
        '  %all-reduce = f32[] add(%a, %b), metadata={op_name="a = b all-reduce(c)"}',
        line("{{1,0}}", "all-to-all", flag=""),
        "  %p = f32[4]{0} collective-permute(%y), channel_id=2, source_target_pairs={{0,1}}",
        line("{{0}}", "all-gather", flag=""),  # the one replica, so all devices
        line("{{1,0},{2}}", "reduce-scatter"),
    ]
    assert groups_in(program[0], 3) == []
    assert groups_in("\n".join(program), 3) == [(1, 0), (0, 1, 2), (2,)]


def test_an_unknown_spelling_is_an_error() -> None:
    with pytest.raises(wigwag.ArgumentError, match=r"cannot read .* ring<4>"):
        groups_in(line("ring<4>"), 4)


@pytest.mark.parametrize(
    ("kind", "result", "largest", "part"),
    [
        ("all-reduce", "(f32[], f64[2,N]{1,0})", 2**30 - 1, "2147483648 elements"),
        ("reduce-scatter", "s8[N]{0}", 2**31 - 1, "2147483648 elements"),
        ("all-gather", "c64[2,N]{1,0}", 2**31 - 1, "2147483648 elements"),
        ("all-to-all", "(bf16[1,N]{1,0}, bf16[1,N]{1,0})", 2**30 - 1, "2147483648 bytes"),
        ("collective-permute", "pred[N]{0}", 2**31 - 1, "2147483648 bytes"),
        ("collective-permute", "f8e4m3fn[N]{0}", 2**31 - 1, "2147483648 bytes"),
    ],
)
def test_a_part_that_xla_cannot_count_is_an_error(
    kind: str, result: str, largest: int, part: str
) -> None:
    program = f"%x = {result} {kind}(%y), replica_groups={{{{0,1}},{{2,3}}}}"
    assert groups_in(program.replace("N", str(largest)), 4) == [(0, 1), (2, 3)]
    with pytest.raises(wigwag.ArgumentError, match=f"{kind} of {part}"):
        groups_in(program.replace("N", str(largest + 1)), 4)
