"""Both halves of the tasks. Tasks, tools and checks are model-written.

Within a half, tasks with the same tools are neighbours, so that a server can reuse the start of the prompt.
"""

import report.tasks
import tuning.tasks

TASKS = (*tuning.tasks.TASKS, *report.tasks.TASKS)
BY_ID = {task.id: task for task in TASKS}
