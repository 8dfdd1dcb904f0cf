"""How an agent learns of its sub-agents: by a recorded call, since that depends on timing.

The call changes nothing. Its caller marks what it was given as read, and so does its replay.
"""

from cellbus.bus import Message
from cellbus.kernel import Context, Request

from ._state import Conversation, Mail, RunAgents, TaskStatus


class TaskInfo(Message):
    task_id: str
    agent: str
    title: str
    status: TaskStatus


class Inbox(Message):
    mail: tuple[Mail, ...] = ()
    tasks: tuple[TaskInfo, ...] = ()

    @property
    def running(self) -> int:
        return sum(task.status == "running" for task in self.tasks)


class CheckInbox(Request[Inbox], kind="inbox", cost={}, bookkeeping=True):
    conversation: str
    wait: bool = False
    """Until there is mail, or no sub-agent is running."""
    task_id: str | None = None
    """Only this sub-agent, and its latest report, read or not."""


async def check_inbox(request: CheckInbox, ctx: Context) -> Inbox:
    conversation = ctx.for_run(RunAgents).conversations[request.conversation]
    while True:
        inbox = _look(conversation, request.task_id)
        if not request.wait or inbox.mail or not inbox.running:
            return inbox
        await conversation.wait_for_news()


def _look(conversation: Conversation, task_id: str | None) -> Inbox:
    if task_id is None:
        tasks = [task for task in conversation.tasks.values() if not task.closed]
        mail = list(conversation.mail.values())
    else:
        tasks = [conversation.tasks[task_id]]
        mail = [task.report for task in tasks if task.report is not None]
    infos = (TaskInfo(task_id=t.id, agent=t.agent, title=t.title, status=t.status) for t in tasks)
    return Inbox(mail=tuple(mail), tasks=tuple(infos))
