# Packets with descriptors, on a Unix socket. Neither call ever blocks.

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <string.h>
    #include <sys/socket.h>
    #define MM_MAX_FDS 64
    typedef union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MM_MAX_FDS * sizeof(int))];
    } mm_fds;

    static inline ssize_t mm_send(int sock, const void *data, size_t size, int *fds, int count) {
        mm_fds control = {{CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
        struct iovec part = {(void *)data, size};
        struct msghdr packet = {.msg_iov = &part, .msg_iovlen = 1};
        if (count) {
            memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
            packet.msg_control = &control;
            packet.msg_controllen = CMSG_SPACE(count * sizeof(int));
        }
        return sendmsg(sock, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);
    }

    static inline ssize_t mm_receive(int sock, void *data, size_t size, int *fds, int *count) {
        mm_fds control;
        struct iovec part = {data, size};
        struct msghdr packet = {.msg_iov = &part, .msg_iovlen = 1};
        ssize_t received;
        packet.msg_control = &control;
        packet.msg_controllen = sizeof(control);
        /* A reset is reported ahead of the packets that are still queued. */
        do received = recvmsg(sock, &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        while (received < 0 && errno == ECONNRESET);
        *count = 0;
        if (received >= 0 && CMSG_FIRSTHDR(&packet) && control.header.cmsg_type == SCM_RIGHTS) {
            *count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
            memcpy(fds, CMSG_DATA(&control.header), *count * sizeof(int));
        }
        return received;
    }
    """
    enum: MAX_FDS "MM_MAX_FDS"
    ssize_t send_packet "mm_send"(int sock, const void* data, size_t size, int* fds, int count)
    ssize_t receive_packet "mm_receive"(int sock, void* data, size_t size, int* fds, int* count)


cdef enum:  # The first byte of a packet.
    HELLO = 1  # The protocol's name and version, the sender's label, and the file of the rings.
    WAKE_UP
    SEGMENTS  # An Announcement for each descriptor that comes with it.
    REFUSAL  # Text that says why the sender is hanging up.
