/** A failure whose message tells the user what happened and what to do. */
export class PageError extends Error {
  /** `recovery` selects the control that is offered: "retry", "api-key", or null for none. */
  constructor(message, recovery = null) {
    super(message);
    this.recovery = recovery;
  }
}
