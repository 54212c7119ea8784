"""Plan, execute, review, around the built-in loop. The work gets two rounds at most."""

ROUNDS = 2


def setup(agent):
    async def plan_execute_review(proceed, task):
        plan = await agent.complete(f"Write a short numbered plan for this task:\n{task}")
        agent.say(f"Plan:\n{plan}")
        turn = await proceed(f"{task}\n\nFollow this plan:\n{plan}")
        for _ in range(ROUNDS - 1):
            if turn.stop_reason != "answered":
                break
            review = await agent.complete(
                f"Task: {task}\nResult: {turn.answer}\nReply APPROVED, or say what is missing."
            )
            if review.strip().startswith("APPROVED"):
                break
            turn = await proceed(f"A review found this. Put it right:\n{review}")
        return turn

    agent.advise("loop", "plan_execute_review", plan_execute_review)
