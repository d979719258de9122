import os
import subprocess
import tempfile

from treadle import Context, ToolError, tool


@tool(idempotent=True)
def commit_file(issue: int, path: str, content: str, message: str, context: Context) -> str:
    """Commit the new text of one file to the issue's own branch.

    Args:
        issue: The issue's number.
        path: The file, relative to the repository.
        content: Its whole new text.
        message: The commit's subject.
    """
    branch, trailer = f"fix/issue-{issue}", f"Treadle-Call: {context.idempotency_key}"
    # An index of its own leaves the work tree alone, so runs cannot disturb each other or a person.
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"GIT_INDEX_FILE": os.path.join(folder, "index")}

        def git(*arguments: str, text: str = "") -> str:
            done = subprocess.run(
                ["git", "--literal-pathspecs", *arguments],
                cwd=context.workspace,
                env=environment,
                input=text.encode(),
                capture_output=True,
            )
            if done.returncode:
                raise ToolError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')}")
            return done.stdout.decode().strip()

        tip = git("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
        # The trailer is what makes a repeat after a crash harmless.
        if not (tip and git("log", "--format=%h", "--fixed-strings", f"--grep={trailer}", tip)):
            parent = tip or git("rev-parse", "HEAD")
            git("read-tree", parent)
            mode = "100755" if git("ls-files", "--stage", "--", path).startswith("100755") else "100644"
            blob = git("hash-object", "-w", "--stdin", text=content)
            git("update-index", "--add", "--cacheinfo", mode, blob, path)
            commit = git("commit-tree", git("write-tree"), "-p", parent, text=f"{message}\n\n{trailer}\n")
            git("update-ref", f"refs/heads/{branch}", commit, tip)
    return f"Committed to the branch {branch}."
