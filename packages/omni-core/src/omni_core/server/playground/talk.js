// The Talk panel: live voice, in which the server decides when a turn starts and ends.

import { $, element, showList } from "./dom.js";
import { onSubmit } from "./forms.js";
import { fillTurn, following, scrollToEnd, turnElement } from "./log.js";
import { Player, RATE } from "./player.js";
import { onRecords, recordsOf, removeRecords } from "./records.js";
import { openSocket } from "./server.js";
import { Call } from "./talk-call.js";
import { offerFor } from "./watch.js";

const FULL_SCALE = 32767;

/** Runs the Talk panel, which streams the microphone to a live session and plays its answers. */
export function talk(panel) {
  const form = panel.querySelector("form");
  const sign = $("#live"); // It is outside the panel, so it stays in view under every tab.
  const hangUp = sign.querySelector("button");
  showTranscript(panel);

  onSubmit(form, async (signal, report) => {
    if (!isSecureContext) {
      throw new Error("A browser gives the microphone only to localhost or HTTPS. Open the page there.");
    }
    const { model } = offerFor(panel);
    const player = new Player();
    const context = new AudioContext();
    let stream, socket, call;
    try {
      report("Opening the microphone");
      const microphone = await recorder(context);
      stream = await openMicrophone();
      context.createMediaStreamSource(stream).connect(microphone);
      signal.throwIfAborted();
      sign.hidden = false;
      report("Connecting");
      socket = openSocket(`v1/realtime?${new URLSearchParams({ model })}`);
      call = new Call({ socket, player, form, model, report });
      addEventListener("pagehide", () => call.end(), { once: true });
      microphone.port.onmessage = ({ data: samples }) => {
        sign.querySelector("meter").value = Math.max(...samples) / FULL_SCALE;
        call.hear(samples);
      };
      await new Promise((resolve, reject) => {
        signal.onabort = hangUp.onclick = resolve;
        socket.onmessage = ({ data }) => call.handle(JSON.parse(data));
        socket.onclose = ({ reason }) => reject(call.whyClosed(reason));
        stream.getTracks()[0].onended = () => reject(new Error("The microphone is gone. Start again."));
      });
    } finally {
      if (document.activeElement === hangUp) $("section:not([hidden])").focus({ preventScroll: true });
      sign.hidden = true;
      if (socket) socket.onmessage = null;
      socket?.close();
      call?.end();
      stream?.getTracks().forEach((track) => track.stop());
      context.close();
      player.close();
    }
  });
}

/** Keeps the turns of every call in view, until the user clears them. */
function showTranscript(panel) {
  const log = panel.querySelector(".log");
  const clear = panel.querySelector("[name=clear]");

  function create({ role, model, isFirst, created }) {
    const node = element("div", { className: "exchange" }, turnElement(role, role === "user" ? "You" : model));
    const time = new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    if (isFirst) node.prepend(element("span", { className: "divider" }, `New call, ${time}`));
    return node;
  }

  function fill({ lastChild: turn }, { text, note, isWhole }) {
    fillTurn(turn, text, note);
    turn.classList.toggle("waiting", !isWhole && !note);
  }

  function show() {
    const turns = recordsOf("talk");
    // Two tabs may be in calls at once, whose turns must not be mixed.
    const calls = [...new Set(turns.map(({ call }) => call))];
    turns.sort((one, other) => calls.indexOf(one.call) - calls.indexOf(other.call));
    following(log, () => showList(log, turns, create, fill));
    clear.hidden = !turns.length;
  }

  clear.addEventListener("click", () => {
    if (!confirm("Remove the transcripts of all calls from this browser?")) return;
    log.focus();
    removeRecords(recordsOf("talk"));
  });
  panel.addEventListener("shown", () => scrollToEnd(log));
  onRecords("talk", show);
  show();
}

async function openMicrophone() {
  try {
    // Without echo cancellation, the answer would interrupt itself.
    return await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } });
  } catch (error) {
    throw new Error(`The microphone did not open (${error.message}). Allow it for this page.`);
  }
}

async function recorder(context) {
  await context.audioWorklet.addModule(new URL("microphone.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  return new AudioWorkletNode(context, "microphone", { ...mono, processorOptions: { rate: RATE } });
}
