// A streamed chat, read aloud on request.

import { Turn, onSubmit } from "./parts.js";
import { Player } from "./player.js";
import { events } from "./server.js";

const ALOUD = { modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } };

/** Runs the Chat panel, which sends the whole conversation with each message. */
export function chat(panel, model) {
  const form = panel.querySelector("form");
  const log = panel.querySelector(".log");
  const { message, aloud, stop, forget } = form.elements;
  let history = [];
  aloud.parentNode.hidden = !model.abilities.includes("spoken chat");

  forget.addEventListener("click", () => {
    stop.click();
    history = [];
    log.replaceChildren();
    form.querySelector("[role=alert]").replaceChildren();
    message.focus();
  });

  onSubmit(form, async (signal) => {
    const earlier = history; // Forgetting replaces `history`, so a stopped turn does not join the new one.
    const userMessage = { role: "user", content: message.value };
    const question = new Turn(log, "user", userMessage.content);
    const answer = new Turn(log, "assistant");
    const player = aloud.checked ? new Player() : null;
    const body = { model: model.id, messages: [...earlier, userMessage], stream: true };
    if (player) Object.assign(body, ALOUD);
    signal.addEventListener("abort", () => {
      player?.stop();
      answer.note("Stopped");
    });
    message.value = "";
    log.setAttribute("aria-busy", true);
    try {
      for await (const { choices } of events("v1/chat/completions", { body, signal })) {
        const { delta, finish_reason } = choices[0] ?? {};
        answer.add(delta?.content ?? delta?.audio?.transcript);
        if (delta?.audio?.data) player.play(delta.audio.data);
        if (finish_reason === "length") answer.note("Reached the length limit");
      }
      await player?.finished();
    } finally {
      player?.close();
      log.removeAttribute("aria-busy");
      if (answer.text) {
        earlier.push(userMessage, { role: "assistant", content: answer.text });
      } else { // The message goes back in the box, to be changed or sent again.
        question.node.remove();
        answer.node.remove();
        message.value ||= userMessage.content;
      }
    }
  });
}
