// A streamed chat, read aloud on request.

import { Turn, onSubmit } from "./parts.js";
import { Player } from "./player.js";
import { events } from "./server.js";

const ALOUD = { modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } };

export function chat(panel, model) {
  const [form, log] = [panel.querySelector("form"), panel.querySelector(".log")];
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
    const [earlier, asked] = [history, { role: "user", content: message.value }];
    const [question, answer] = [new Turn(log, "user", asked.content), new Turn(log, "assistant")];
    const player = aloud.checked ? new Player() : null;
    const body = { model: model.id, messages: [...earlier, asked], stream: true, ...(player && ALOUD) };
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
        earlier.push(asked, { role: "assistant", content: answer.text });
      } else { // The message goes back in the box, to be changed or sent again.
        question.node.remove();
        answer.node.remove();
        message.value ||= asked.content;
      }
    }
  });
}
