// Asking the model for a turn's reply.

import { streamChat } from "./api.js";
import { shownThinking } from "./settings.js";

export const isUnanswered = (turn) => turn.failed && !turn.answer && !turn.reasoning;

function asQuestion({ question, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

function asMessages(turn) {
  const { reasoning, answer } = turn;
  // Templates leave out past reasoning, which is all there is of a reply that was stopped early.
  const reply = answer ? { content: answer, reasoning_content: reasoning } : { content: reasoning };
  return [asQuestion(turn), { role: "assistant", ...reply }];
}

function requestFor({ model, settings: { system, ...sampling }, turns }) {
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.slice(0, -1).filter((turn) => !isUnanswered(turn)).flatMap(asMessages),
    asQuestion(turns.at(-1)),
  ];
  return { model, messages, truncation: "auto", ...sampling, enable_thinking: shownThinking() };
}

function describe(usage, reason, limit) {
  const { completion_tokens: made, prompt_tokens: read, dropped_messages: dropped } = usage;
  const notes = [`${made} tokens, after ${read} of prompt (${usage.prompt_tokens_details.cached_tokens} cached).`];
  if (reason === "length") notes.push(made === limit ? "It reached Max tokens." : "It ran out of room; ask it to go on.");
  if (dropped) notes.push(`The oldest ${dropped} messages were left out, to fit the context.`);
  return notes.join(" ");
}

// Fills in the chat's last turn, and calls `grew` after each piece.
export async function writeReply(chat, signal, grew) {
  const turn = chat.turns.at(-1);
  const request = requestFor(chat);
  let reason;
  try {
    for await (const { usage, choices: [choice] } of streamChat(request, signal)) {
      if (usage) {
        turn.note = describe(usage, reason, request.max_tokens);
      } else {
        turn.answer += choice.delta.content ?? "";
        turn.reasoning += choice.delta.reasoning_content ?? "";
        reason = choice.finish_reason;
        grew();
      }
    }
  } catch (error) {
    turn.failed = !signal.aborted;
    turn.note = turn.failed ? error.message : "Stopped.";
  }
}
