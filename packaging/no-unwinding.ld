/* A panic aborts, and a binary without symbols has no use for backtraces. So the unwinding tables, an eighth of
   its size, serve nothing. */
SECTIONS { /DISCARD/ : { *(.eh_frame .eh_frame_hdr) } } INSERT AFTER .text;
