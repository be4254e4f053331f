// Asks for the API key whenever the server wants one that the page does not have.

import { $, setText } from "./dom.js";
import { onSubmit } from "./forms.js";
import { useKey } from "./server.js";
import { fetchOffers, onServer, poll, server } from "./watch.js";

/** Shows the key's form while the server tells only its status. */
export function askForKey() {
  const form = $("#unlock");
  onServer(() => {
    const { status, stages } = server.report;
    if (stages) {
      form.hidden = true;
      form.reset();
      setText(form.querySelector("[role=alert]"), "");
    } else if (status && form.hidden) {
      form.hidden = false;
      // A restart with another key must not send the rest of a message into this field.
      if (!document.activeElement.matches("input, textarea")) form.elements.key.focus();
    }
  });
  onSubmit(form, async () => {
    useKey(form.elements.key.value);
    await fetchOffers().catch((error) => {
      throw error.code === "invalid_api_key" ? new Error("This is not the server's key. Check it.") : error;
    });
    await poll();
    const controls = document.querySelectorAll("section:not([hidden]) form :is(textarea, input, button)");
    [...controls].find((control) => control.offsetParent)?.focus();
  });
}
