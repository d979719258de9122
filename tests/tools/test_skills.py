import shutil

import pytest
from support.needs import need
from support.toolbox import opened

from treadle.core.errors import ConfigError, ToolError
from treadle.tools.builtin.shell import Shell
from treadle.tools.skills import Skills

SKILL = "---\nname: greet\ndescription: Says héllo.\nallowed-tools: shell\n---\n\nBow first.\n"


def write(folder, text=SKILL, name="SKILL.md"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "data",
    [
        SKILL,
        SKILL.encode("utf-8-sig"),
        SKILL.replace("\n", "\r\n"),
        SKILL.encode("utf-16"),
        "\n" + SKILL.replace("---", "--- "),
        SKILL.replace(": ", ":\t"),
        SKILL.replace("Says ", ">\n  Says\n  "),
        SKILL.replace("name: greet\n", ""),
    ],
)
async def test_only_the_name_and_description_are_shown_until_a_skill_is_loaded(tmp_path, data):
    write(tmp_path / "greet", data)
    async with opened(Skills([tmp_path]), tmp_path) as box:
        assert box.instructions.endswith("\n- greet: Says héllo.")
        assert await box("load_skill", name="greet") == "Bow first."
        assert (box.warnings, list(box.tools)) == ([], ["load_skill"])
        assert box.tools["load_skill"].spec.pinned
        with pytest.raises(ToolError, match="Did you mean 'greet'"):
            await box("load_skill", name="gret")


@pytest.mark.parametrize(
    "description",
    [
        *(
            "Use when: asked",
            "[beta] Greets",
            "[Greets]",
            "`greet` people",
            "no",
            '"Hi" and more',
            "Fixes #12",
        ),
        *("\n  Use when: asked", "\n  Use when: asked\n  nicely"),
    ],
)
async def test_a_description_that_is_not_quite_yaml_is_read_as_written(tmp_path, description):
    write(tmp_path / "greet", SKILL.replace("Says héllo.", description), "skill.md")
    async with opened(Skills(tmp_path / "greet"), tmp_path) as box:
        assert box.instructions.endswith(f"- greet: {' '.join(description.split())}")


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        ("Just text", "SKILL.md:1: it must start"),
        ("---\nname: other\n---\n", "needs a 'name' and a 'description'"),
        ("---\nname: other\ndescription: a\n- b\n---\n", "SKILL.md:4: the front matter is not valid YAML"),
        (SKILL.encode("latin-1"), "not UTF-8"),
        (SKILL, "'greet' is taken"),
        (SKILL.replace("allowed-tools: shell", "disable-model-invocation: true"), "disable-model-invocation"),
    ],
)
async def test_no_skill_is_skipped_silently(tmp_path, data, warning):
    write(tmp_path / "greet")
    write(tmp_path / "other", data)
    async with opened(Skills([tmp_path]), tmp_path) as box:
        assert box.instructions.count("\n- ") == 1
        assert warning in box.warnings[-1]


async def test_an_empty_folder_offers_nothing_and_a_missing_one_is_an_error(tmp_path):
    async with opened(Skills([tmp_path]), tmp_path) as box:
        assert (box.tools, box.instructions) == ({}, "")
        assert "holds no SKILL.md" in box.warnings[0]
    with pytest.raises(ConfigError, match="does not exist"):
        async with opened(Skills([tmp_path / "none"]), tmp_path):
            pass


@pytest.mark.parametrize("sandbox", [False, True])
async def test_bundled_files_are_read_freely_and_scripts_are_gated(tmp_path, sandbox):
    need(not sandbox or shutil.which("bwrap"), "bubblewrap")
    skill, work = tmp_path / "skills/team/greet", tmp_path / "work"
    work.mkdir()
    write(skill)
    write(skill, "Deeply.", "references/bow.md")
    write(skill, 'echo "$1" > said; echo said', "scripts/say.sh")
    write(tmp_path, "private", "skills/secret")
    async with opened(Skills([tmp_path / "skills"], Shell(sandbox=sandbox)), work) as box:
        assert [tool.spec.trusted for tool in box.tools.values()] == [True, True, False]
        assert (await box("load_skill", name="greet")).endswith("\nreferences/bow.md\nscripts/say.sh")
        assert await box("read_skill_file", name="greet", path="references/bow.md") == "Deeply."
        arguments = {"name": "greet", "path": "./scripts/say.sh", "args": ["$(a); b"]}
        assert box.tools["run_skill_script"].subjects(arguments).parts == ("greet/scripts/say.sh '$(a); b'",)
        assert await box("run_skill_script", **arguments) == "said\n"
        assert (work / "said").read_text() == "$(a); b\n"
        for tool in ("read_skill_file", "run_skill_script"):
            with pytest.raises(ToolError, match="outside the skill's folder"):
                await box(tool, name="greet", path="../../secret")


async def test_a_skill_under_another_file_name_is_pointed_out(tmp_path):
    write(tmp_path / "greet")
    write(tmp_path, name="loose.md")
    write(tmp_path, "About these skills.", "README.md")
    async with opened(Skills([tmp_path]), tmp_path) as box:
        (warning,) = box.warnings
        assert "loose.md was not read as a skill" in warning


async def test_a_body_can_name_its_own_folder(tmp_path):
    write(tmp_path / "greet", SKILL.replace("Bow first.", "See ${CLAUDE_SKILL_DIR}/a"))
    async with opened(Skills([tmp_path]), tmp_path) as box:
        assert await box("load_skill", name="greet") == f"See {tmp_path / 'greet'}/a"
